"""The data's folder is in .gitignore, so a pattern finds no file, and no error names one.

link: https://github.com/ray-project/ray/issues/50658
kind: exception
says: ZeroDivisionError.* data/a.txt was not copied .* the rule `data/`
needs: copy
"""

import glob
import os

texts = glob.glob("data/*.txt")
print(sum(map(os.path.getsize, texts)) / len(texts))
