"""The parts of the device_sync patch. They import torch, so the declaration names them lazily."""
