"""Limits on input. Each is far above real use: see docs/reference/limits.md."""

from typing import Final

MAX_FILE_BYTES: Final = 64 << 20
MAX_FILE_VALUES: Final = 5_000_000
MAX_REQUEST_VALUES: Final = 500_000
MAX_NESTING: Final = 100
MAX_ALIAS_CHARACTERS: Final = 8_000_000
"""How much longer a YAML file would be with its aliases written out."""
MAX_CONTAINERS: Final = 1_000
"""Of any pod, such as one that a runtime reports or that `audit` reads."""
MAX_PODS: Final = 10_000
"""On one node."""
MAX_CLUSTER_OBJECTS: Final = 15_000
"""Quotas, priority classes and namespaces, on one node."""
MAX_REPLICAS: Final = 10_000
MAX_OBJECTS: Final = 100_000
"""Of one command's manifests, with its workloads expanded."""

# Of one pod that is to be decided by its spec.
MAX_POD_BYTES: Final = 32 << 10
"""In the state file."""
MAX_SPEC_CONTAINERS: Final = 100
MAX_LABELS: Final = 128
MAX_TERMS: Final = 12
MAX_REQUIREMENTS: Final = 64
"""In all its terms together, as are the values, among which namespaces count."""
MAX_VALUES: Final = 256
MAX_ANNOTATION_LENGTH: Final = 256
"""Of an isolation annotation's value."""

MAX_CLUSTER_BYTES: Final = 4 << 20
"""Of the quotas, priority classes and namespaces in the state file."""
MAX_NAMESPACE_QUOTA_PARTS: Final = 400
"""One namespace's quotas, their resources and their scopes, together."""
MAX_QUOTA_RESOURCES: Final = 32
MAX_QUOTA_SCOPES: Final = 8

TOO_DEEP: Final = f"nesting is deeper than the limit of {MAX_NESTING} levels"
