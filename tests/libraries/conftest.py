"""optimum-onnx needs an older transformers than the other tests, so .ci/libraries runs these on their own."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("optimum") else ["test_*.py"]
