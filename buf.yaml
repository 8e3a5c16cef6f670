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
