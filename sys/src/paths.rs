//! Each path in `/run/billet`, under its one writer. These files join processes, and let a child go on where the last
//! one died. The two that the control-plane manager shares are in `billet_api::enrol::control_plane`.

// Written by PID 1.

/// What PID 1 found in the initramfs and on the disks.
pub const BOOT: &str = "/run/billet/boot.json";
/// A log for each service. The child adds the kernel's.
pub const LOGS: &str = "/run/billet/log";
/// How the services fare.
pub const SERVICE_STATES: &str = "/run/billet/service-states.json";
/// The writable layer of `/etc`.
pub const ETC: &str = "/run/billet/etc";

// Written by `billet-agent seal`; the child deletes keys from it.

/// The keys that derive from the TPM's secret.
pub const SEAL: &str = "/run/billet/seal";

// Written by `fetch`.

/// Where the ISO is mounted while it is read.
pub const ISO_MOUNT: &str = "/run/billet/iso";

// Written by `storage`.

/// Where the mounted STATE is backed up.
pub const STATE_BACKUP: &str = "/run/billet/state-backup.json";
/// The files of a STATE that is being made, or the copy of one that is being salvaged.
pub const STATE_SCRATCH: &str = "/run/billet/state-scratch";
/// DATA is mounted here first. So a DATA at its own place is ready, wherever a child has died.
pub const DATA_STAGING: &str = "/run/billet/data";
/// The writable side of `/volumes`.
pub const VOLUMES: &str = "/run/billet/volumes";
/// The disk's secret, while an encrypted STATE is open.
pub const OPEN_VAULT: &str = "/run/billet/vault/open.json";
/// That STATE is not sealed to the new keys alone, in a release that rotates them.
pub const SEAL_ROTATION: &str = "/run/billet/vault/rotation";
/// The disk whose STATE did not open.
pub const LOCKED_DISK: &str = "/run/billet/vault/locked";
/// The disk that STATE is on.
pub const SYSTEM_DISK: &str = "/run/billet/install/system-disk";
/// The `[install]` settings that have been dealt with.
pub const INSTALL_HANDLED: &str = "/run/billet/install/handled";
/// Is there if the restart into an installed disk led back to the boot medium.
pub const INSTALL_CAME_BACK: &str = "/run/billet/install/came-back";
/// The files that follow a host to its disk.
pub const INSTALL_STATE: &str = "/run/billet/install/state";
/// The kernel image to install.
pub const INSTALL_UKI: &str = "/run/billet/install/disk.efi";
/// Is there once the last boot's logs on DATA have been moved out of the way.
pub const LOGS_TURNED: &str = "/run/billet/logs-turned";
/// Why the last boot ended.
pub const LAST_SHUTDOWN: &str = "/run/billet/last-shutdown";
/// While this is there, PID 1 runs only the services that it lists.
pub const SERVICES_HELD: &str = "/run/billet/services-held";

// Written by `identity`.

/// Why this boot has enrolled no Secure Boot keys. A later child lacks the TPM's key, and must not judge anew.
pub const KEYS_DECLINED: &str = "/run/billet/keys-declined";

// Written by `net`.

/// What each link's routers have advertised.
pub const ROUTERS: &str = "/run/billet/routers";

// Written by `kube`.

/// A file for each service that PID 1 is to run. That of the control-plane manager is from `enrol`.
pub const SERVICE_SPECS: &str = "/run/billet/services";
/// The pods' priorities, grace periods and sidecars.
pub const SHUTDOWN_PODS: &str = "/run/billet/pods.json";
/// The values from before the config set them.
pub const ORIGINAL_SYSCTLS: &str = "/run/billet/sysctls.json";
/// Is there once kubelet's checkpoints of the last boot have been set aside.
pub const CHECKPOINTS_CLEARED: &str = "/run/billet/checkpoints-cleared";
/// A certificate shares its file with its key, so that the two change as one.
pub const KUBELET_CLIENT: &str = "/run/billet/pki/client.pem";
/// The same for kubelet's serving certificate.
pub const KUBELET_SERVING: &str = "/run/billet/pki/serving.pem";
/// The serving certificate that the running kubelet has loaded.
pub const KUBELET_SERVING_LOADED: &str = "/run/billet/pki/serving-loaded.json";
/// kube-proxy's token, or its certificate and key.
pub const PROXY_CREDENTIAL: &str = "/run/billet/pki/kube-proxy";

// Written by `ops`.

/// How often an operator has had each service restarted.
pub const SERVICE_RESTARTS: &str = "/run/billet/service-restarts.json";
/// How far each log has been taken into the spool.
pub const LOGS_SPOOLED: &str = "/run/billet/logs-spooled.json";
/// The lines that are yet to be shipped, while there is no DATA.
pub const MEMORY_SPOOL: &str = "/run/billet/spool";

// Written by `policy`.

/// Where the CNI plugin asks for a new pod's rules to be loaded.
pub const POLICY_SOCKET: &str = "/run/billet/policy.sock";

// Written by the CNI plugin `billet-policy`.

/// A file for each pod on the built-in network.
pub const ATTACHMENTS: &str = "/run/billet/attachments";

// Each file is written by the component that has the table of its name.

/// The nftables tables that have been loaded in this boot.
pub const NFT_TABLES: &str = "/run/billet/nft";

// Written by `update`, once PID 1 has begun it.

/// When a release's trial began and when it ends, in seconds since the boot.
pub const RELEASE_TRIAL: &str = "/run/billet/trial.json";
