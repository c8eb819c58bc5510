"""Someone else's job in the same folder. It writes files and rows until its input ends, and then lists the files."""

import os
import select
import sqlite3
import sys
from pathlib import Path

database, written = sqlite3.connect("results.db", timeout=60), []
while not select.select([sys.stdin], [], [], 0.1)[0]:
    path = Path("outputs" if os.path.isdir("outputs") else ".", f"job-{len(written)}.txt")
    path.write_text(str(path))
    with database:
        database.execute("insert into rows values (?)", (len(written),))
    written.append(path)
print(*written)
