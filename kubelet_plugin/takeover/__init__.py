"""Taking a node over from NVIDIA's DRA driver, under the pods that it started."""
