import sys

import vllm_patches
from vllm_patches.core.settings import SettingError

try:
    # The package's import leaves this to us, since Python would show its error as a traceback.
    vllm_patches.apply_all()
except SettingError as error:
    print(f"vllm-patches: {error}", file=sys.stderr)
    sys.exit(2)

from vllm_patches.cli import main

sys.exit(main())
