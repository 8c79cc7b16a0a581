"""Capabilities that concern DistributedDataParallel and device meshes."""

FEATURES = {
    "ddp": "DistributedDataParallel",
    "device_mesh": "DeviceMesh and DTensor",
}
