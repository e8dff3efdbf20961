#!/bin/busybox sh
# Load the kernel modules, in the order of their names, and enter the node's read-only root.
set -e
busybox mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do
    busybox insmod "$module"
done
busybox mount -t ext4 -o ro /dev/vda /root
busybox mount --move /dev /root/dev
exec busybox switch_root /root /system/init
