"""For each line `METHOD URL` on standard input, send that request with urllib's default settings."""

import json
import sys
import urllib.error
import urllib.request

for line in sys.stdin:
    method, url = line.split()
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, method=method), timeout=40)
    except urllib.error.HTTPError as error:
        response = error
    except OSError as error:
        print(json.dumps([0, None, str(error)]), flush=True)
        continue
    print(json.dumps([response.status, response.headers["Outgate-Reason"], response.read().decode()]), flush=True)
