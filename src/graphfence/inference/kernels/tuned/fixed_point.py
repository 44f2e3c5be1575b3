"""What keeps a kernel's bits independent of its tile."""

# A fused multiply-add rounds once, and where the compiler fuses follows the code around it.
UNFUSED = {"enable_fp_fusion": False}
