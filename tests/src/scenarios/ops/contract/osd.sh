# A cluster of one monitor, and one OSD on the disk $DISK.
busybox --install -s /bin
ln -s python3.13 /usr/bin/python3
export PATH=/usr/sbin:/usr/bin:/bin
mkdir -p /etc/ceph /var/lib/ceph/bootstrap-osd /var/lib/ceph/mon /var/lib/ceph/osd /var/log/ceph /var/run/ceph
cat > /etc/ceph/ceph.conf <<END
[global]
fsid = 7c1d0b6e-5a43-4f0e-9b52-d3a8e61f24c9
mon_host = v2:127.0.0.1:3300
public_addr = 127.0.0.1
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
osd_op_queue = wpq
# They need instructions that an emulated processor lacks.
osd_erasure_code_plugins = ""
osd_class_dir = /none
osd_open_classes_on_start = false
osd_crush_update_on_start = false
END
ceph-authtool --create-keyring /var/lib/ceph/bootstrap-osd/ceph.keyring --gen-key --name client.bootstrap-osd
ceph-mon --mkfs --id a
ceph-mon --id a
ceph-volume inventory --format json "$DISK" | grep '"available": true'
ceph-volume raw prepare --bluestore --no-tmpfs --data "$DISK"
ceph-volume raw list "$DISK" | grep '"osd_id": 0'
ceph-osd --id 0
until ceph osd stat | grep '1 up'; do pidof ceph-osd; sleep 1; done
# The host has seen what was written.
grep -x E:ID_FS_TYPE=ceph_bluestore "/run/udev/data/b$(cat "/sys/class/block/${DISK#/dev/}/dev")"
