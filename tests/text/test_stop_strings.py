from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.text.stop_strings import StopStrings


@settings(max_examples=500)
@given(
    pieces=st.lists(st.text("abé", max_size=4), max_size=8),
    stops=st.lists(st.text("abé", min_size=1, max_size=5), max_size=3),
    include_match=st.booleans(),
)
def test_the_first_match_to_end_wins_however_the_text_is_cut(pieces, stops, include_match):
    text = "".join(pieces)
    expected = (text, None)
    for end in range(len(text), 0, -1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            expected = (text[: end if include_match else end - len(stop)], stop)

    scanner, shown, fed, found = StopStrings(stops, include_match=include_match), "", "", None
    for piece in pieces:
        safe, found = scanner.push(piece), scanner.match
        shown, fed = shown + safe, fed + piece
        if found:
            break
        assert shown == fed or any(stop.startswith(fed[len(shown) :]) for stop in stops)
    assert (shown + scanner.flush(), found) == expected
