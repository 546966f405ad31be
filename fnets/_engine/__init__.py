"""The one engine under `backward`, `parallel_do` and `fit`: shards, devices, gradients and updates."""
