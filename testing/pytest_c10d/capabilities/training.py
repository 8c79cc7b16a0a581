"""Capabilities that concern DistributedDataParallel and device meshes."""

FEATURES = {
    "ddp": "DistributedDataParallel",
    "device_mesh": "DeviceMesh and DTensor",
    "fsdp": "fully_shard",
    "init_device_mesh": "meshes that make their own groups, with torch's new_group",
}
