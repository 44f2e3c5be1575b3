"""Every private PyTorch name that graphfence uses, each with its reason."""
