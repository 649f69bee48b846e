import sys

from vllm_patches.cli import main

sys.exit(main())
