import os
import sys
import tempfile

from differential.campaign import Campaign, parse

options = parse()
with tempfile.TemporaryDirectory() as folder:
    # A campaign's kernels would push the user's own out of the cache. Two threads are enough to divide a loop.
    defaults = {"LAZYGRAD_CACHE": folder, "POCL_CACHE_DIR": folder, "LAZYGRAD_THREADS": "2", "OMP_NUM_THREADS": "1"}
    # The bounds make many large temporaries. These keep glibc from mapping fresh pages for each.
    defaults |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    os.environ.update(defaults | {"POCL_WORK_GROUP_SPECIALIZATION": "0"} | os.environ)
    sys.exit(not Campaign(options).run())
