version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    # Folders follow the Python import path, corelet.proto.
    - PACKAGE_DIRECTORY_MATCH
    # The name corelet.v1.ResourceManager is public.
    - SERVICE_SUFFIX
  ignore_only:
    # CRI's own names and numbers, so that recorded calls can be read as JSON.
    ENUM_VALUE_PREFIX: [proto/cri/cri.proto]
    ENUM_ZERO_VALUE_SUFFIX: [proto/cri/cri.proto]
