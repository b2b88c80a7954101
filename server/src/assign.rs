//! Gives the records that are about to be approved their pod ranges, so that no two approvals get the same one.
//!
//! A choice is written to a register before its Host is. The register is read before the Hosts, and an entry leaves it
//! only once its Host can be seen, so whoever chooses sees every earlier choice in one or the other.

use anyhow::{Result, anyhow, ensure};
use billet_api::pod_ranges::{POOL_KIND, Pool, Space};
use billet_api::record::Record;
use ipnet::IpNet;
use kube::ResourceExt;

use crate::register::{RESERVED, Register};
use crate::review::{Review, list_if_defined};
use crate::{Cluster, discover, now};

/// How long a choice is kept for a Host that has not come, in seconds. It is longer than any approval may take.
const RESERVATION: u64 = 4 * 3600;

/// Fills in one record's ranges, or says why it cannot have any. `set` are those that its Host or Node already has.
pub fn choose(space: &mut Space, record: &mut Record, set: &[IpNet], pools: &[Pool]) -> Result<(), String> {
    let name = record.name.as_str();
    if record.pod_cidrs.is_empty() {
        let allocate = || space.allocate(name, record.instance_group.as_deref(), pools);
        record.pod_cidrs = if set.is_empty() { allocate()? } else { set.into() };
    }
    billet_api::pod_ranges::check_unchanged(name, set, &record.pod_cidrs)?;
    if set.is_empty() {
        space.check(name, &record.pod_cidrs)?;
    }
    space.claim(name, &record.pod_cidrs);
    Ok(())
}

fn key(record: &Record) -> String {
    format!("{}_{}", record.name, record.fingerprint().label())
}

async fn pools(cluster: &Cluster) -> Result<Vec<Pool>> {
    let objects = list_if_defined(cluster, cluster.pod_pools(), "list PodPools").await?;
    let read =
        objects.iter().map(|pool| Pool::from_spec(&format!("{POOL_KIND} {}", pool.name_any()), &pool.data["spec"]));
    Ok(read.collect::<Result<_, _>>()?)
}

/// Returns the cluster as it was read, and each record with its ranges. `given` pools replace the cluster's.
pub async fn reserve<'a>(
    cluster: &'a Cluster,
    records: &[Record],
    given: &[Pool],
    replace: bool,
) -> Result<(Review<'a>, Vec<Result<Record>>)> {
    let pools = if given.is_empty() { pools(cluster).await? } else { given.into() };
    if pools.is_empty() && records.iter().all(|record| record.pod_cidrs.is_empty()) {
        let review = Review::read(cluster).await?;
        let kept =
            |record: &Record| Ok(Record { pod_cidrs: review.host_ranges(&record.name).into(), ..record.clone() });
        let records = records.iter().map(kept).collect();
        return Ok((review, records));
    }
    ensure!(
        !discover::allocates_pod_ranges(cluster).await,
        "kube-controller-manager gives this cluster's Nodes their pod ranges; set its --allocate-node-cidrs=false, or \
         approve with no range and no pool"
    );
    let (services, mut attempt) = (discover::service_ranges(cluster).await?, 0);
    loop {
        let mut register = Register::read(cluster, RESERVED).await?;
        let (review, before) = (Review::read(cluster).await?, register.entries().clone());
        let mut space = Space::new(services.clone());
        review.names().claims().for_each(|(name, range)| space.claim(name, &[*range]));
        // A value is `TIME RANGE...`.
        register.entries().retain(|key, value| {
            let mut words = value.split(' ');
            let made: u64 = words.next().and_then(|time| time.parse().ok()).unwrap_or(0);
            let ranges: Vec<IpNet> = words.filter_map(|range| range.parse().ok()).collect();
            let name = key.split('_').next().unwrap_or_default();
            let is_open =
                made + RESERVATION > now() && name.parse().is_ok_and(|name| review.host_ranges(&name) != ranges);
            space.claim(name, if is_open { &ranges } else { &[] });
            is_open
        });
        let assign = |record: &Record| {
            let mut record = record.clone();
            let set = review.set_ranges(&record);
            if !review.admits(&record, replace)? {
                // It is approved as it is, and without --replace it stays so.
                record.pod_cidrs = set.into();
                return Ok(record);
            }
            let former = review.names().hosts_of(record.statement.key).filter(|host| host.name != record.name);
            former.for_each(|host| space.release(host.name.as_str()));
            choose(&mut space, &mut record, set, &pools).map_err(|cause| anyhow!(cause))?;
            if record.pod_cidrs != review.host_ranges(&record.name) {
                let ranges: String = record.pod_cidrs.iter().map(|range| format!(" {range}")).collect();
                register.entries().insert(key(&record), format!("{}{ranges}", now()));
            }
            Ok(record)
        };
        let assigned = records.iter().map(assign).collect();
        if *register.entries() == before || register.write(cluster, attempt).await? {
            return Ok((review, assigned));
        }
        attempt += 1;
    }
}

/// Gives up the reservations of records whose Hosts are written. One that is left runs out by itself.
pub async fn release(cluster: &Cluster, records: &[Record]) {
    let keys: Vec<String> = records.iter().filter(|record| !record.pod_cidrs.is_empty()).map(key).collect();
    if !keys.is_empty() {
        let _ =
            Register::change(cluster, RESERVED, |entries| keys.iter().for_each(|key| drop(entries.remove(key)))).await;
    }
}
