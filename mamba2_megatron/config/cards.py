"""The peak rates of GPUs, from their data sheets. MFU is measured and planned against these."""

# Dense bf16. The first of these that is part of the card's name applies.
PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100-": 312,
    "A100 ": 312,  # the separator rules out the RTX A1000
    "L40S": 362,
}


def peak_tflops_of(card: str) -> float | None:
    return next((peak for name, peak in PEAK_TFLOPS.items() if name in card), None)
