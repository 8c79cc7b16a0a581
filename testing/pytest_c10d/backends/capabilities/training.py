"""Capabilities that concern DistributedDataParallel and device meshes."""

FEATURES = {
    "ddp": "DistributedDataParallel",
    "ddp_cpp_hooks": "DDP's built-in hooks, which need a future that was made in C++",
    "device_mesh": "DeviceMesh and DTensor",
    "fsdp": "fully_shard",
    "init_device_mesh": "meshes that make their own groups, with torch's new_group",
}
