# One cluster cannot have both, so shards take the place of MPS, in the same counts.
s/\bmps\b/shard/g
