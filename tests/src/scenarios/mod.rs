//! The scenarios, a file per theme. Each has a lab of its own, and runs the image as it is shipped.

mod arm64;
mod cluster;
mod command_line;
mod enrol;
mod first_hour;
mod install;
mod main_job;
mod net;
mod ops;
mod packages;
mod tools;
mod trust;
mod update;
mod upstream;

use anyhow::Result;
use billet_qemu::Lab;

use self::Level::{Containers, Processes, Vms};
use self::update::kubernetes::OLD;
use crate::support::Kit;
use crate::support::reach::SOCAT;

pub struct Scenario {
    pub name: &'static str,
    pub level: Level,
    pub story: fn(&Kit, &Lab) -> Result<()>,
    pub suite: Suite,
}

/// The smallest that has a scenario. Any scenario also runs by its name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suite {
    Default,
    All,
    Soak,
}

/// What a scenario runs beside its lab's servers. It takes the lowest that can show what it is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    /// `billet` alone, or with simulated hosts.
    Processes,
    /// Hosts that need no firmware and no kernel of their own.
    Containers,
    Vms,
}

impl Scenario {
    /// Gets what it needs beyond the kit, because its lab cannot reach out.
    pub fn fetch(&self, kit: &Kit) -> Result<()> {
        match self.name {
            name if name.starts_with("arm64-") => arm64::fetch(kit, name),
            "main-labs" | "main-tutorial" | "main-own-lab" => billet_lab::tools::fetch(false).map(drop),
            "cluster-lab" => billet_lab::tools::fetch(false).and_then(|_| kit.fetch_for(&["--control-plane"])),
            "ops-fleet" => kit.packages(&ops::fleet::PACKAGES).map(drop),
            "ops-insight" => kit.packages(&ops::insight::PACKAGES).map(drop),
            "main-image" => kit.fetch_for(&["--drivers=virtual"]),
            "main-package" => kit.fetch_for(&["--kubernetes", OLD]),
            "main-upstream" => upstream::programs(false).and_then(|_| kit.fetch_for(&["--control-plane"])),
            "main-git-install" => packages::fetch_for_git(kit),
            "install-extras" => {
                kit.fetch_for(&["--drivers=virtual"]).and_then(|()| kit.fetch_package(install::extras::PACKAGE))
            }
            "net-policy" | "net-mesh" => kit.packages(SOCAT.packages).map(drop),
            "ops-storage" => kit.packages(&ops::storage::PACKAGES).map(drop),
            "ops-contract" => ops::contract::fetch(kit),
            "ops-coverage" | "ops-tailored" => ops::hardware::catalog().map(drop),
            "ops-volumes" | "ops-cut-volumes" => ops::volumes::fetch(kit),
            "update-from-release" => kit.released().fetch_for(&[]),
            "update-kubernetes" | "update-skew" => {
                kit.fetch_for(&["--kubernetes", OLD]).and_then(|()| kit.servers(OLD, false)).map(drop)
            }
            "cluster-upgrade" => kit
                .fetch_for(&["--control-plane"])
                .and_then(|()| kit.fetch_for(&["--control-plane", "--kubernetes", OLD])),
            "trust-rotate" => kit.released().fetch_for(&[]),
            "cluster-from-release" => {
                kit.released().fetch_for(&["--control-plane"]).and_then(|()| kit.fetch_for(&["--control-plane"]))
            }
            "cluster-snapshots" => cluster::etcd::rclone().map(drop),
            "cluster-safeguards" | "cluster-claims" | "cluster-machines" | "cluster-rotate" => Ok(()),
            "cluster-etcd-full" | "cluster-failover" | "cluster-first-secrets" => Ok(()),
            name if name.starts_with("cluster-") => kit.fetch_for(&["--control-plane"]),
            _ => Ok(()),
        }
    }
}

const fn default(name: &'static str, level: Level, story: fn(&Kit, &Lab) -> Result<()>) -> Scenario {
    Scenario { name, level, story, suite: Suite::Default }
}

const fn long(name: &'static str, level: Level, story: fn(&Kit, &Lab) -> Result<()>) -> Scenario {
    Scenario { name, level, story, suite: Suite::All }
}

const fn soak(name: &'static str, level: Level, story: fn(&Kit, &Lab) -> Result<()>) -> Scenario {
    Scenario { name, level, story, suite: Suite::Soak }
}

pub const SCENARIOS: &[Scenario] = &[
    default("main-join", Vms, main_job::join),
    default("main-out-of-band", Vms, main_job::out_of_band),
    default("main-reboot", Containers, main_job::reboot),
    default("main-refuse", Containers, main_job::refuse),
    default("main-tampered", Vms, main_job::tampered),
    default("main-crash", Containers, main_job::crash),
    long("main-stuck", Containers, main_job::stuck),
    default("main-image", Processes, tools::image),
    default("main-labs", Vms, tools::labs),
    default("main-command-line", Processes, command_line::all),
    default("main-init", Containers, first_hour::init),
    long("main-tutorial", Vms, first_hour::tutorial),
    long("main-own-lab", Vms, first_hour::own_lab),
    long("main-package", Vms, packages::dist),
    long("main-upstream", Containers, upstream::official),
    long("main-git-install", Vms, packages::git),
    default("enrol-config", Processes, enrol::config),
    default("enrol-review", Processes, enrol::review),
    default("enrol-approvals", Processes, enrol::approvals::granted),
    default("enrol-review-forms", Processes, enrol::forms::page),
    default("enrol-schemas", Processes, enrol::schemas::checked),
    default("enrol-flood", Processes, enrol::flood),
    default("enrol-files", Processes, enrol::ranges::files),
    default("enrol-ranges", Processes, enrol::ranges::pools),
    long("enrol-replicas", Processes, enrol::replicas::two),
    long("enrol-keys", Processes, enrol::lifetime::keys),
    long("enrol-kops", Vms, enrol::kops::bootstrap),
    long("enrol-kops-ipv6", Containers, enrol::kops::ipv6),
    default("enrol-kops-renew", Containers, enrol::kops::renew),
    long("enrol-kubeadm", Vms, enrol::clusters::kubeadm),
    long("enrol-split-ca", Containers, enrol::clusters::split),
    long("enrol-in-cluster", Containers, enrol::replicas::in_cluster),
    long("enrol-replace", Containers, enrol::lifetime::replace),
    long("enrol-outage", Containers, enrol::replicas::outage),
    long("enrol-sleep", Containers, enrol::lifetime::sleep),
    long("enrol-rotate", Containers, enrol::lifetime::rotate),
    long("enrol-renew", Containers, enrol::lifetime::renew),
    default("net-static", Vms, net::fixed),
    default("net-explain", Processes, net::node_ips::explain),
    long("net-ipv4", Containers, net::ipv4::only),
    long("net-dhcp-outage", Containers, net::ipv4::outage),
    long("net-ipv6-slaac", Containers, net::ipv6::slaac),
    long("net-ipv6-dhcp", Containers, net::ipv6::dhcp),
    long("net-ipv6-primary", Containers, net::ipv6::primary),
    long("net-ipv6-late", Containers, net::ipv6::late),
    long("net-storage", Vms, net::links::storage),
    long("net-bond", Vms, net::links::bond),
    long("net-bridge", Vms, net::links::bridge),
    long("net-clock", Vms, net::clock),
    long("net-cloud", Containers, net::node_ips::cloud),
    long("net-two-nodes", Containers, net::pod_networks::two_nodes),
    long("net-new-ranges", Containers, net::pod_networks::new_ranges),
    long("net-own-plugin", Vms, net::pod_networks::own_plugin),
    long("net-later-plugin", Containers, net::pod_networks::later_plugin),
    long("net-source", Containers, net::node_ips::source),
    default("net-policy", Containers, net::policy::enforced),
    long("net-policy-rights", Containers, net::policy::unreadable),
    long("net-firewall", Vms, net::firewall::closed),
    long("net-mesh", Vms, net::mesh::shops),
    long("net-config", Containers, net::config::layers),
    long("net-closed", Containers, net::closed::site),
    default("install-server", Processes, install::server::files),
    default("install-pxe", Vms, install::netboot::pxe),
    long("install-http6", Vms, install::netboot::http6),
    long("install-bios", Vms, install::netboot::bios),
    long("install-firmware", Vms, install::netboot::firmware),
    long("install-own-server", Vms, install::own_server::dnsmasq),
    long("install-iso", Vms, install::media::iso),
    long("install-nvme", Vms, install::media::nvme),
    long("install-flash", Vms, install::media::device),
    long("install-two-disks", Vms, install::media::two_disks),
    long("install-two-paths", Vms, install::media::two_paths),
    long("install-clones", Vms, install::review::clones),
    long("install-extras", Vms, install::extras::site),
    default("install-bad-sectors", Vms, install::recovery::sectors),
    long("install-full-data", Vms, install::recovery::full),
    long("install-damaged-data", Vms, install::recovery::damaged),
    default("install-cut-first-boot", Vms, install::cuts::first_boot),
    long("install-cut-install", Vms, install::cuts::install),
    long("install-cut-enrolment", Vms, install::cuts::enrolment),
    default("ops-coverage", Processes, ops::hardware::coverage),
    long("ops-hardware", Vms, ops::hardware::devices),
    long("ops-consoles", Vms, ops::hardware::consoles),
    long("ops-tailored", Vms, ops::hardware::one_host),
    long("ops-mirror", Vms, ops::hardware::mirror),
    long("ops-mirror-rented", Vms, ops::hardware::rented),
    long("ops-paths", Vms, ops::hardware::paths),
    default("ops-power", Vms, ops::machine::power),
    default("ops-fleet", Containers, ops::fleet::two_hosts),
    long("ops-insight", Vms, ops::insight::without_kubelet),
    long("ops-manage", Vms, ops::manage::everyday),
    long("ops-in-flight", Containers, ops::manage::in_flight),
    long("ops-nat", Containers, ops::manage::nat),
    long("ops-review", Processes, ops::review::page),
    long("ops-doctor", Containers, ops::faults::doctor),
    long("ops-trial", Containers, ops::faults::trial),
    long("ops-services", Containers, ops::faults::services),
    default("ops-graceful", Containers, ops::graceful::reboot),
    long("ops-shutdown", Containers, ops::endings::in_order),
    long("ops-reset", Vms, ops::endings::reset),
    long("ops-retire", Vms, ops::endings::retire),
    long("ops-upkeep", Vms, ops::upkeep::one_node),
    long("ops-storage", Vms, ops::storage::sets),
    long("ops-contract", Vms, ops::contract::one_node),
    long("ops-conformance", Vms, ops::conformance::one_node),
    long("ops-volumes", Vms, ops::volumes::one_node),
    soak("ops-cut-volumes", Vms, ops::cuts::volumes),
    soak("ops-cut-mirror", Vms, ops::cuts::mirror),
    default("update-everyday", Vms, update::everyday),
    default("update-drain", Processes, update::drain::guarded),
    default("update-config", Containers, update::config::corrected),
    long("update-from-release", Vms, update::released::and_back),
    long("update-kubernetes", Containers, update::kubernetes::two_workers),
    long("update-skew", Containers, update::kubernetes::skew),
    long("update-bad", Vms, update::faults::bad_releases),
    long("update-unfit", Containers, update::faults::unfit_releases),
    long("update-outage", Containers, update::faults::outage),
    default("update-daemon-set", Containers, update::faults::daemon_set),
    long("update-forged", Containers, update::forgeries::refused),
    long("update-cuts", Vms, update::cuts::update),
    soak("update-crowd", Processes, update::crowd::rollout),
    default("cluster-safeguards", Processes, cluster::manager::safeguards),
    long("cluster-etcd-full", Processes, cluster::etcd::full),
    long("cluster-snapshots", Processes, cluster::etcd::snapshots),
    long("cluster-failover", Processes, cluster::etcd::failover),
    long("cluster-first-secrets", Processes, cluster::rotation::first_secrets),
    long("cluster-rotate", Containers, cluster::rotation::interrupted),
    long("cluster-from-release", Vms, cluster::rotation::from_release),
    long("cluster-lab", Vms, first_hour::whole_cluster),
    long("cluster-ipv6", Vms, cluster::ipv6),
    long("cluster-single", Containers, cluster::single),
    long("cluster-cold", Vms, cluster::cold),
    long("cluster-restore", Containers, cluster::restore),
    long("cluster-three", Containers, cluster::several::three),
    long("cluster-mesh", Vms, cluster::several::behind_nat),
    long("cluster-move", Containers, cluster::several::moved),
    long("cluster-upgrade", Containers, cluster::several::upgrade),
    default("cluster-claims", Processes, cluster::machines::restore),
    long("cluster-machines", Vms, cluster::machines::claims),
    default("trust-quotes", Processes, trust::quotes::checked),
    default("trust-join", Vms, trust::join),
    long("trust-diskless", Vms, trust::diskless),
    long("trust-option-roms", Vms, trust::option_roms::enrolment),
    long("trust-theft", Vms, trust::theft::stolen),
    long("trust-update", Vms, trust::updates::sealed),
    long("trust-rotate", Vms, trust::rotation::keys),
    long("trust-earlier", Vms, trust::updates::earlier),
    long("arm64-fleet", Vms, arm64::fleet),
    long("arm64-netboot", Vms, arm64::netboot),
    long("arm64-sealed", Vms, arm64::sealed),
    long("arm64-ready", Vms, arm64::ready),
];
