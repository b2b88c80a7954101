//! The scenarios, a file per theme. Each has a lab of its own, and boots the image as it is shipped.

mod cluster;
mod command_line;
mod enrol;
mod install;
mod main_job;
mod net;
mod ops;
mod packages;
mod tools;
mod trust;
mod update;

use anyhow::Result;
use billet_qemu::Lab;

use self::update::kubernetes::OLD;
use crate::support::Kit;

pub struct Scenario {
    pub name: &'static str,
    pub story: fn(&Kit, &Lab) -> Result<()>,
    pub tier: Tier,
}

/// Which runs include a scenario. Each takes in the tiers before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Default,
    All,
    Soak,
}

impl Scenario {
    /// Gets what it needs beyond the kit, because its lab cannot reach out.
    pub fn fetch(&self, kit: &Kit) -> Result<()> {
        match self.name {
            "main-image" => kit.fetch_for(&["--drivers=virtual"]),
            "main-package" => kit.fetch_for(&["--kubernetes", OLD]),
            "main-git-install" => packages::fetch_for_git(kit),
            "install-extras" => kit.fetch_package(install::extras::PACKAGE),
            "ops-storage" => kit.packages(&ops::storage::PACKAGES).map(drop),
            "update-from-release" => kit.released().fetch_for(&[]),
            "update-kubernetes" | "update-skew" => {
                kit.fetch_for(&["--kubernetes", OLD]).and_then(|()| kit.servers(OLD, false)).map(drop)
            }
            "cluster-upgrade" => kit
                .fetch_for(&["--control-plane"])
                .and_then(|()| kit.fetch_for(&["--control-plane", "--kubernetes", OLD])),
            "cluster-safeguards" | "cluster-claims" => Ok(()),
            name if name.starts_with("cluster-") => kit.fetch_for(&["--control-plane"]),
            _ => Ok(()),
        }
    }
}

const fn default(name: &'static str, story: fn(&Kit, &Lab) -> Result<()>) -> Scenario {
    Scenario { name, story, tier: Tier::Default }
}

const fn long(name: &'static str, story: fn(&Kit, &Lab) -> Result<()>) -> Scenario {
    Scenario { name, story, tier: Tier::All }
}

const fn soak(name: &'static str, story: fn(&Kit, &Lab) -> Result<()>) -> Scenario {
    Scenario { name, story, tier: Tier::Soak }
}

pub const SCENARIOS: &[Scenario] = &[
    default("main-join", main_job::join),
    default("main-out-of-band", main_job::out_of_band),
    default("main-reboot", main_job::reboot),
    default("main-refuse", main_job::refuse),
    default("main-crash", main_job::crash),
    long("main-stuck", main_job::stuck),
    default("main-image", tools::image),
    default("main-labs", tools::labs),
    default("main-command-line", command_line::all),
    long("main-package", packages::dist),
    long("main-git-install", packages::git),
    default("enrol-config", enrol::config),
    default("enrol-review", enrol::review),
    default("enrol-approvals", enrol::approvals::granted),
    default("enrol-review-forms", enrol::forms::page),
    default("enrol-schemas", enrol::schemas::checked),
    default("enrol-flood", enrol::flood),
    default("enrol-files", enrol::ranges::files),
    default("enrol-ranges", enrol::ranges::pools),
    long("enrol-replicas", enrol::replicas::two),
    long("enrol-keys", enrol::lifetime::keys),
    long("enrol-kops", enrol::kops::bootstrap),
    long("enrol-kops-ipv6", enrol::kops::ipv6),
    long("enrol-kops-renew", enrol::kops::renew),
    long("enrol-kubeadm", enrol::clusters::kubeadm),
    long("enrol-split-ca", enrol::clusters::split),
    long("enrol-in-cluster", enrol::replicas::in_cluster),
    long("enrol-replace", enrol::lifetime::replace),
    long("enrol-outage", enrol::replicas::outage),
    long("enrol-sleep", enrol::lifetime::sleep),
    long("enrol-rotate", enrol::lifetime::rotate),
    long("enrol-renew", enrol::lifetime::renew),
    default("net-static", net::fixed),
    default("net-explain", net::node_ips::explain),
    long("net-ipv4", net::ipv4::only),
    long("net-dhcp-outage", net::ipv4::outage),
    long("net-ipv6-slaac", net::ipv6::slaac),
    long("net-ipv6-dhcp", net::ipv6::dhcp),
    long("net-ipv6-primary", net::ipv6::primary),
    long("net-ipv6-late", net::ipv6::late),
    long("net-storage", net::links::storage),
    long("net-bond", net::links::bond),
    long("net-bridge", net::links::bridge),
    long("net-clock", net::clock),
    long("net-cloud", net::node_ips::cloud),
    long("net-two-nodes", net::pod_networks::two_nodes),
    long("net-new-ranges", net::pod_networks::new_ranges),
    long("net-own-plugin", net::pod_networks::own_plugin),
    long("net-config", net::config::layers),
    long("net-closed", net::closed::site),
    default("install-server", install::server::files),
    default("install-pxe", install::netboot::pxe),
    long("install-http6", install::netboot::http6),
    long("install-bios", install::netboot::bios),
    long("install-firmware", install::netboot::firmware),
    long("install-own-server", install::own_server::dnsmasq),
    long("install-iso", install::media::iso),
    long("install-nvme", install::media::nvme),
    long("install-flash", install::media::device),
    long("install-two-disks", install::media::two_disks),
    long("install-two-paths", install::media::two_paths),
    long("install-clones", install::review::clones),
    long("install-extras", install::extras::site),
    default("install-bad-sectors", install::recovery::sectors),
    long("install-full-data", install::recovery::full),
    long("install-damaged-data", install::recovery::damaged),
    long("install-cut-first-boot", install::cuts::first_boot),
    long("install-cut-install", install::cuts::install),
    long("install-cut-enrolment", install::cuts::enrolment),
    long("ops-hardware", ops::machine::hardware),
    default("ops-power", ops::machine::power),
    long("ops-manage", ops::manage::everyday),
    long("ops-in-flight", ops::manage::in_flight),
    long("ops-nat", ops::manage::nat),
    long("ops-review", ops::review::page),
    long("ops-doctor", ops::faults::ten),
    long("ops-trial", ops::faults::trial),
    long("ops-services", ops::faults::services),
    long("ops-shutdown", ops::endings::in_order),
    long("ops-reset", ops::endings::reset),
    long("ops-retire", ops::endings::retire),
    long("ops-memory", ops::upkeep::memory),
    long("ops-repair", ops::upkeep::repair),
    long("ops-storage", ops::storage::sets),
    default("update-everyday", update::everyday),
    default("update-drain", update::drain::guarded),
    default("update-config", update::config::corrected),
    long("update-from-release", update::released::and_back),
    long("update-kubernetes", update::kubernetes::two_workers),
    long("update-skew", update::kubernetes::skew),
    long("update-bad", update::faults::bad_releases),
    long("update-outage", update::faults::outage),
    long("update-daemon-set", update::faults::daemon_set),
    long("update-forged", update::forgeries::refused),
    long("update-cuts", update::cuts::update),
    long("cluster-safeguards", cluster::manager::safeguards),
    long("cluster-single", cluster::single),
    long("cluster-cold", cluster::cold),
    long("cluster-restore", cluster::restore),
    soak("cluster-three", cluster::several::three),
    soak("cluster-move", cluster::several::moved),
    long("cluster-upgrade", cluster::several::upgrade),
    default("cluster-claims", cluster::machines::restore),
    long("cluster-machines", cluster::machines::claims),
    default("trust-quotes", trust::quotes::checked),
    default("trust-join", trust::join),
    long("trust-diskless", trust::diskless),
    long("trust-option-roms", trust::option_roms::enrolment),
    long("trust-theft", trust::theft::stolen),
    long("trust-update", trust::updates::sealed),
    long("trust-earlier", trust::updates::earlier),
];
