"""Times Shunt and its rivals side by side: interleaved, pinned, and several times over."""
