"""Sends each [token, conversation, message] of the JSON list on stdin on a new connection, and prints the answers."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def send_message(item):
    token, conversation, message = item
    body = json.dumps({"conversation": conversation, "message": message}).encode()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    try:
        return json.load(urlopen(Request(sys.argv[1], body, headers), timeout=60))["answer"]
    except HTTPError as error:
        return error.code


with ThreadPoolExecutor(4) as pool:
    print(json.dumps(list(pool.map(send_message, json.load(sys.stdin)))))
