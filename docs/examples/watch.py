"""Two silent jobs under the same watch. The one that computes is left alone, and the one that sleeps is stopped."""

import sys

from mpirun_kit import JobHung, Watch, checkrun, exe

watch = Watch("2s", on_hang="kill")
checkrun(exe(sys.executable)["-c", "import time\nwhile time.process_time() < 3: pass"], watch=watch)
print("the computation finished")
try:
    checkrun(exe("sleep")[600], watch=watch)
except JobHung as error:
    print(error)
