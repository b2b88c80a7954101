//! Reserves the keys and pod ranges of records that are about to be approved, so that no two approvals get the same.
//!
//! A reservation is written to a register before its Host is. The register is read before the Hosts, and an entry
//! leaves it only once its Host can be seen or will not come, so whoever reserves sees every earlier choice in one or
//! the other.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, anyhow, bail, ensure};
use billet_api::identity::record::Record;
use billet_api::net::pod_ranges::{POOL_KIND, Pool, Space};
use ipnet::IpNet;
use kube::ResourceExt;

use super::{Review, list_if_defined};
use crate::client::register::{RESERVED, Register};
use crate::client::{Cluster, discover};
use crate::crds::objects::{self, Host};
use crate::now;

/// How long pod ranges are kept for a Host that has not come, in seconds.
const RANGE_HOLD: u64 = 4 * 3600;
/// The same for a key. It is short, because an interrupted approval keeps its machine from any other name that long.
pub(crate) const KEY_HOLD: u64 = 180;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    /// Neither the name nor the key may be taken.
    #[default]
    Add,
    /// Takes the name from whatever holds it, and the key from any other name.
    Replace,
    /// Gives a Host another key, which must have no other name. Its pod ranges stay as they are.
    NewKey,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Options<'a> {
    pub mode: Mode,
    /// Where pod ranges come from, if not from the cluster's PodPools.
    pub pools: Option<&'a [Pool]>,
}

pub(crate) enum Plan {
    /// The key is approved as this Host, which gives all that was asked for.
    Keep(Record),
    /// `reservation` is for [`release`].
    Write { host: Record, reservation: String },
}

/// The cluster as it was read, and the register as that reading left it. Nobody else has reserved anything for as long
/// as the register stays so.
pub(crate) struct Reading<'a> {
    pub review: Review<'a>,
    pub begun: Instant,
    /// The same in Unix seconds. A hold that had run out by then has its Host in the review, if it has one.
    read_at: u64,
    register: Option<String>,
}

/// An entry of the register: `NAME_FINGERPRINT[_RANDOM]: TIME [KEY] RANGE...`.
#[derive(Debug, PartialEq, Eq)]
struct Reservation {
    name: String,
    made: u64,
    key: Option<String>,
    ranges: Vec<IpNet>,
}

impl Reservation {
    fn parse(id: &str, value: &str) -> Self {
        let words: Vec<&str> = value.split(' ').collect();
        Self {
            name: id.split('_').next().unwrap_or_default().into(),
            made: words[0].parse().unwrap_or(0),
            key: words.iter().find(|word| word.starts_with("ed25519:")).map(|word| (*word).into()),
            ranges: words.iter().filter_map(|word| word.parse().ok()).collect(),
        }
    }

    fn value(host: &Record, now: u64) -> String {
        let ranges: String = host.pod_cidrs.iter().map(|range| format!(" {range}")).collect();
        format!("{now} {}{ranges}", host.statement.key)
    }

    /// `host` is the one that has this name now.
    fn is_open(&self, host: Option<&Host>, now: u64) -> bool {
        let has_key = match (&self.key, host) {
            (Some(key), Some(Ok(host))) => *key == host.statement.key.to_string(),
            (Some(_), _) => false,
            (None, _) => true,
        };
        let has_ranges = self.ranges.is_empty() || host.is_some_and(|host| !objects::ranges(host).is_empty());
        let hold = if self.ranges.is_empty() { KEY_HOLD } else { RANGE_HOLD };
        !(has_key && has_ranges) && now.saturating_sub(self.made) < hold
    }

    /// Why a key that this reserves cannot be approved under `name` now, if it cannot.
    fn check_name(&self, name: &str, now: u64) -> Result<()> {
        let left = KEY_HOLD.saturating_sub(now.saturating_sub(self.made));
        ensure!(
            self.name == name || left == 0,
            "this key is being approved as {} at this moment; if that approval was interrupted, try again in {left} s",
            self.name
        );
        Ok(())
    }
}

/// Fills in one record's ranges, or says why it cannot have any. `set` are those that its Host or Node already has.
pub fn choose(space: &mut Space, record: &mut Record, set: &[IpNet], pools: &[Pool]) -> Result<(), String> {
    let name = record.name.as_str();
    if record.pod_cidrs.is_empty() {
        record.pod_cidrs =
            if set.is_empty() { space.allocate(name, record.instance_group.as_deref(), pools)? } else { set.into() };
    }
    billet_api::net::pod_ranges::check_unchanged(name, set, &record.pod_cidrs)?;
    if set.is_empty() {
        space.check(name, &record.pod_cidrs)?;
    }
    space.claim(name, &record.pod_cidrs);
    Ok(())
}

async fn pools(cluster: &Cluster) -> Result<Vec<Pool>> {
    let objects = list_if_defined(cluster, cluster.pod_pools(), None, "list PodPools").await?;
    let read =
        objects.iter().map(|pool| Pool::from_spec(&format!("{POOL_KIND} {}", pool.name_any()), &pool.data["spec"]));
    Ok(read.collect::<Result<_, _>>()?)
}

/// Returns what is to be done with each record. An `earlier` reading spares another if it still holds, and must have
/// the Hosts that were written by it.
pub(crate) async fn reserve<'a>(
    cluster: &'a Cluster,
    records: &[Record],
    options: Options<'_>,
    mut earlier: Option<Reading<'a>>,
) -> Result<(Reading<'a>, Vec<Result<Plan>>)> {
    let mode = options.mode;
    let pools = match options.pools {
        Some(given) => given.into(),
        None if mode == Mode::NewKey => Vec::new(),
        None => pools(cluster).await?,
    };
    let names_ranges = records.iter().any(|record| !record.pod_cidrs.is_empty());
    let gives_ranges = mode != Mode::NewKey && (names_ranges || !pools.is_empty());
    let mut services = Vec::new();
    if gives_ranges {
        ensure!(
            !discover::allocates_pod_ranges(cluster).await,
            "kube-controller-manager gives this cluster's Nodes their pod ranges; set its --allocate-node-cidrs=false, \
             or approve with no range and no pool"
        );
        services = discover::service_ranges(cluster).await?;
    }
    // Each approval has entries of its own, so that one that gives up does not release another's.
    let random = getrandom::u32()?;
    let mut attempt = 0;
    loop {
        let mut register = Register::read(cluster, RESERVED).await?;
        let (begun, read_at) = (Instant::now(), now());
        let (review, begun, read_at) = match earlier.take() {
            Some(old) if old.register.as_deref() == register.version() => (old.review, old.begun, old.read_at),
            _ => (Review::read(cluster).await?, begun, read_at),
        };
        let mut space = review.names().space(services.clone());
        let mut by_key: HashMap<String, Vec<Reservation>> = HashMap::new();
        register.entries().retain(|id, value| {
            let reservation = Reservation::parse(id, value);
            if !reservation.is_open(review.names().hosts.get(&reservation.name), read_at) {
                return false;
            }
            space.claim(&reservation.name, &reservation.ranges);
            by_key.entry(reservation.key.clone().unwrap_or_default()).or_default().push(reservation);
            true
        });
        let mut plan = |record: &Record| {
            let mut host = record.clone();
            let name = record.name.as_str();
            if !review.admits(record, mode != Mode::Add)? {
                return Ok(Plan::Keep(review.host(name).cloned().unwrap_or(host)));
            }
            let rivals = by_key.entry(record.statement.key.to_string()).or_default();
            rivals.iter().try_for_each(|rival| rival.check_name(name, read_at))?;
            for former in review.names().hosts_of(record.statement.key).filter(|former| former.name != record.name) {
                if mode == Mode::NewKey {
                    bail!("this key is already approved as {}; revoke that host first", former.name);
                }
                space.release(former.name.as_str());
            }
            if gives_ranges {
                choose(&mut space, &mut host, review.set_ranges(record), &pools).map_err(|cause| anyhow!(cause))?;
            } else if mode != Mode::NewKey {
                host.pod_cidrs = review.host_ranges(&record.name).into();
            }
            let reservation = format!("{name}_{}_{random:x}", record.fingerprint().label());
            let value = Reservation::value(&host, now());
            rivals.push(Reservation::parse(&reservation, &value));
            register.entries().insert(reservation.clone(), value);
            Ok(Plan::Write { host, reservation })
        };
        let plans: Vec<Result<Plan>> = records.iter().map(&mut plan).collect();
        let reserves = plans.iter().any(|plan| matches!(plan, Ok(Plan::Write { .. })));
        if !reserves || register.write(cluster, attempt).await? {
            return Ok((Reading { review, begun, read_at, register: register.version().map(String::from) }, plans));
        }
        attempt += 1;
    }
}

/// Gives up reservations whose Hosts are written, or will not be. One that is left runs out by itself.
pub(crate) async fn release(cluster: &Cluster, reservations: &[String]) {
    if !reservations.is_empty() {
        let remove =
            |entries: &mut objects::ByName<String>| reservations.iter().for_each(|id| drop(entries.remove(id)));
        let _ = Register::change(cluster, RESERVED, remove).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::statement;

    fn host(seed: u16, range: &str) -> Record {
        Record { pod_cidrs: Vec::from_iter(range.parse().ok()), ..statement(seed, "a").into() }
    }

    #[test]
    fn a_reservation_is_open_until_its_host_is_there_or_its_time_is_up() {
        const RANGE: &str = "10.1.0.0/24";
        for (range, present, age, is_open) in [
            ("", None, KEY_HOLD - 1, true),
            ("", None, KEY_HOLD, false),
            ("", Some(host(1, "")), 0, false),
            ("", Some(host(2, "")), 0, true),
            (RANGE, None, KEY_HOLD, true),
            (RANGE, None, RANGE_HOLD, false),
            (RANGE, Some(host(1, "")), 0, true),
            (RANGE, Some(host(1, RANGE)), 0, false),
            (RANGE, Some(host(2, RANGE)), 0, true),
        ] {
            let reservation = Reservation::parse("a_x_1", &Reservation::value(&host(1, range), 1000));
            assert_eq!(reservation.is_open(present.map(Ok).as_ref(), 1000 + age), is_open, "{reservation:?} {age}");
        }
    }

    #[test]
    fn a_reserved_key_is_kept_from_other_names_for_a_short_time() {
        let reservation = Reservation::parse("a_x_1", &Reservation::value(&host(1, "10.1.0.0/24"), 1000));
        assert!(reservation.check_name("a", 1000).is_ok());
        let error = reservation.check_name("b", 1030).unwrap_err().to_string();
        assert!(error.contains("being approved as a") && error.ends_with("in 150 s"), "{error}");
        assert!(reservation.check_name("b", 1000 + KEY_HOLD).is_ok());
    }

    #[test]
    fn an_entry_of_version_1_has_no_key_and_still_reserves_its_ranges() {
        let stored = include_str!("../../../../tests/fixtures/v1/objects/billet-pod-ranges.json");
        let stored: k8s_openapi::api::core::v1::ConfigMap = serde_json::from_str(stored).unwrap();
        let (id, value) = stored.data.unwrap().pop_first().unwrap();
        let reservation = Reservation::parse(&id, &value);
        let read = (reservation.name.as_str(), reservation.made, reservation.ranges.len(), &reservation.key);
        assert_eq!(read, ("billet-xsdsrv64", 1_798_714_459, 2, &None));
        assert!(reservation.is_open(None, reservation.made + 1000));
        assert!(!reservation.is_open(Some(&Ok(host(1, "10.244.77.0/24"))), reservation.made + 1000));
    }
}
