"""Send denied requests with large records until the sidecar's spool is full and a read gets `cannot-record`."""

from http.client import HTTPSConnection

connection = HTTPSConnection("api.test", timeout=30)


def get_refusal_reason(path, headers):
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    response.read()
    return response.getheader("Outgate-Reason")


for round in range(2000):
    for _ in range(100):
        get_refusal_reason("/unlisted" + "/filler" * 570, {f"x-filler-{n}": "filler " * 140 + "end" for n in range(30)})
    if get_refusal_reason(f"/read/flood/{round}", {}) == "cannot-record":
        print("full")
        break
