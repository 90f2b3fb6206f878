"""CPU kernels. They know tensors, not modules; `tnt.model.dispatch` decides when they run."""
