"""The network. Read config, layers, embeddings, blocks and network, in that order."""
