//! Who may set each section of the site config, and what a change to it puts at risk.

use super::{Config, Image};

#[derive(Clone, Copy)]
pub struct Policy {
    /// What a source that is not signed may set under Secure Boot: how to reach others, but not whom to believe.
    pub unsigned: Keys,
    /// What the cluster may not set, since it must not say who a host is or whom it trusts.
    pub local_only: &'static [LocalKey],
    pub risk: Risk,
    /// The services that a change may restart.
    pub restarts: &'static [Service],
}

#[derive(Clone, Copy)]
pub enum Keys {
    All,
    Only(&'static [&'static str]),
}

pub struct LocalKey {
    pub key: &'static str,
    pub is_set: fn(&Config) -> bool,
    pub reason: &'static str,
}

/// What a change can do to the way from a host to its server.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Risk {
    None,
    /// Kernel settings, routes to pods, the rules for Services and privileged pods can all come between the two.
    CutsOff,
    MovesAddresses,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    Containerd,
    Kubelet,
    KubeProxy,
}

const NO_KEYS: Keys = Keys::Only(&[]);
const PLAIN: Policy = Policy { unsigned: NO_KEYS, local_only: &[], risk: Risk::None, restarts: &[] };
/// For the sections that give both programs their addresses and their API server.
const NODE_SERVICES: &[Service] = &[Service::Kubelet, Service::KubeProxy];

/// The pattern names every field, so a new section does not compile without its row.
macro_rules! sections {
    ($($section:ident: $policy:expr,)*) => {
        pub const SECTIONS: &[(&str, Policy)] = &[$((stringify!($section), $policy)),*];

        /// The policies of the sections that differ.
        pub fn of_changes(old: &Config, new: &Config) -> Vec<Policy> {
            let Config { $($section),* } = old;
            let differences = [$(*$section != new.$section),*];
            SECTIONS.iter().zip(differences).filter(|(_, differs)| *differs).map(|((_, policy), _)| *policy).collect()
        }
    };
}

sections! {
    version: Policy { unsigned: Keys::All, ..PLAIN },
    node: Policy {
        unsigned: Keys::Only(&["ip_families", "ip_subnets", "ips", "name"]),
        local_only: &[LocalKey {
            key: "node.name",
            is_set: |config| config.node.name.is_some(),
            reason: "an approved host has the name of its Host",
        }],
        risk: Risk::None,
        restarts: NODE_SERVICES,
    },
    enrol: Policy {
        unsigned: Keys::Only(&["servers"]),
        local_only: &[LocalKey {
            key: "enrol.server_keys",
            is_set: |config| !config.enrol.server_keys.is_empty(),
            reason: "a host keeps the keys that it enrolled with",
        }],
        risk: Risk::MovesAddresses,
        restarts: &[],
    },
    cluster: Policy {
        unsigned: NO_KEYS,
        local_only: &[LocalKey {
            key: "cluster.operator_keys",
            is_set: |config| !config.cluster.operator_keys.is_empty(),
            reason: "these come from the image or the ESP, so that the cluster cannot choose them",
        }],
        risk: Risk::CutsOff,
        restarts: &[Service::Containerd, Service::Kubelet, Service::KubeProxy],
    },
    kops: Policy { risk: Risk::CutsOff, restarts: NODE_SERVICES, ..PLAIN },
    kubelet: Policy { restarts: &[Service::Kubelet], ..PLAIN },
    kube_proxy: Policy { risk: Risk::CutsOff, restarts: &[Service::KubeProxy], ..PLAIN },
    containerd: Policy { restarts: &[Service::Containerd], ..PLAIN },
    static_pods: Policy { risk: Risk::CutsOff, ..PLAIN },
    network: Policy {
        // A tunnel says whom to let in.
        unsigned: Keys::Only(&["bonds", "bridges", "dns", "hosts", "keep_leases", "links", "search", "vlans"]),
        local_only: &[],
        risk: Risk::MovesAddresses,
        restarts: NODE_SERVICES,
    },
    pods: Policy { risk: Risk::CutsOff, ..PLAIN },
    firewall: Policy { risk: Risk::CutsOff, ..PLAIN },
    mesh: Policy { risk: Risk::CutsOff, restarts: NODE_SERVICES, ..PLAIN },
    time: PLAIN,
    logs: PLAIN,
    proxy: Policy { restarts: &[Service::Containerd], ..PLAIN },
    trust: Policy { restarts: &[Service::Containerd], ..PLAIN },
    registries: PLAIN,
    kernel: Policy { risk: Risk::CutsOff, ..PLAIN },
    // The agent starts no kubelet if it cannot set the kernel up for it.
    sysctls: Policy { risk: Risk::CutsOff, restarts: &[Service::Kubelet], ..PLAIN },
    shutdown: PLAIN,
    update: Policy {
        local_only: &[LocalKey {
            key: "update.keys",
            is_set: |config| !config.update.keys.is_empty(),
            reason: "release keys come from the image or the ESP, so that the cluster cannot choose them",
        }],
        ..PLAIN
    },
    install: Policy {
        unsigned: Keys::All,
        local_only: &[LocalKey {
            key: "install.secure_boot",
            is_set: |config| config.install.secure_boot.is_some(),
            reason: "keys are enrolled before HostConfigs are read; set it in the image or on the ESP",
        }],
        ..PLAIN
    },
    volumes: PLAIN,
    netboot: Policy { unsigned: Keys::All, ..PLAIN },
    image: Policy {
        local_only: &[LocalKey {
            key: "image",
            is_set: |config| config.image != Image::default(),
            reason: "this is read only by `billet image --config`",
        }],
        ..PLAIN
    },
}

/// Whether a source that is not signed may set this dotted key under Secure Boot.
pub(super) fn may_be_unsigned(key: &str) -> bool {
    let mut parts = key.split('.');
    let (section, name) = (parts.next(), parts.next());
    SECTIONS.iter().filter(|(known, _)| Some(*known) == section).any(|(_, policy)| match policy.unsigned {
        Keys::All => true,
        Keys::Only(names) => name.is_some_and(|name| names.contains(&name)),
    })
}

/// The first key that `config` sets and the cluster may not.
pub(super) fn first_local_key(config: &Config) -> Option<&'static LocalKey> {
    SECTIONS.iter().flat_map(|(_, policy)| policy.local_only).find(|key| (key.is_set)(config))
}
