from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st

from outgate.git import pktline

LINES = st.lists(
    st.sampled_from([b"0000", b"0001"]) | st.text("0a\n", max_size=9).map(str.encode).map(pktline.encode_line)
)


@given(LINES, st.sets(st.integers(1, 60)))
def test_line_boundaries_are_detected_for_any_chunking(packets, offsets):
    stream, ends, lines = b"".join(packets), set(accumulate(map(len, packets))), pktline.PktLineTracker()
    for start, stop in pairwise(sorted({0, len(stream), *(offset for offset in offsets if offset < len(stream))})):
        assert lines.feed_chunk(stream[start:stop]) == (stop in ends)


def test_no_line_boundary_is_reported_after_raw_pack_data():
    lines = pktline.PktLineTracker()
    assert [lines.feed_chunk(data) for data in (b"0008NAK\n", b"PACK", b"0000", b"")] == [True, False, False, False]
