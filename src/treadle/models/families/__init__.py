"""What is special about a model family.

An unlisted family works by default, since `probe` finds out what it allows by running it. Where a family names a part
differently, add the name to `names`.
"""
