//! Carries out approvals, for the command line, the fleet page and a TrustPolicy alike.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use billet_api::identity::record::Record;

use super::Review;
use super::assign::{self, KEY_HOLD, Mode, Options, Plan, Reading};
use crate::client::Cluster;

/// The most hosts that are reserved at once. A ConfigMap has room for 1 MiB.
const BATCH: usize = 500;
/// A write starts within this time of its reservation, and is given as long again. With the minute for which an API
/// server may go on working on it, that is less than the time for which the key is held.
const WINDOW: Duration = Duration::from_secs(KEY_HOLD / 6);
/// For so long one reading of the cluster serves batch after batch. It misses only Hosts that kubectl writes meanwhile.
const REUSE: Duration = Duration::from_secs(20);

pub struct Approval {
    /// As the cluster has it now.
    pub host: Record,
    /// False if the Host was there already.
    pub is_new: bool,
}

impl fmt::Display for Approval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.is_new { "approved" } else { "was already approved" };
        write!(f, "{} {verdict} ({})", self.host.name, self.host.summary())
    }
}

enum Failure {
    /// Someone else has written a Host of this name since the cluster was read.
    Raced(anyhow::Error),
    Final(anyhow::Error),
    /// The Host may yet appear, so its reservation has to stay.
    Unanswered(anyhow::Error),
}

pub async fn approve(cluster: &Cluster, record: Record, options: Options<'_>) -> Result<Approval> {
    let mut outcome = None;
    approve_all(cluster, &[record], options, |_, result| outcome = Some(result)).await?;
    outcome.context("the approval has no outcome")?
}

/// `report` is given each record's index and outcome. A record that is refused holds up no other.
pub async fn approve_all(
    cluster: &Cluster,
    records: &[Record],
    options: Options<'_>,
    mut report: impl FnMut(usize, Result<Approval>),
) -> Result<()> {
    // A replacement frees names that the next may want, so it starts from a fresh reading.
    let batch_size = if options.mode == Mode::Add { BATCH } else { 1 };
    let mut queue: VecDeque<usize> = (0..records.len()).collect();
    let mut may_retry = vec![options.mode == Mode::Add; records.len()];
    let mut earlier: Option<Reading<'_>> = None;
    while !queue.is_empty() {
        let batch: Vec<usize> = queue.drain(..batch_size.min(queue.len())).collect();
        let wanted: Vec<Record> = batch.iter().map(|index| records[*index].clone()).collect();
        let (mut reading, plans) = assign::reserve(cluster, &wanted, options, earlier.take()).await?;
        let reserved_at = Instant::now();
        let (mut settled, mut are_all_written) = (Vec::new(), true);
        for (index, plan) in batch.into_iter().zip(plans) {
            let (host, reservation) = match plan {
                Ok(Plan::Write { host, reservation }) => (host, reservation),
                Ok(Plan::Keep(host)) => {
                    report(index, Ok(Approval { host, is_new: false }));
                    continue;
                }
                Err(error) => {
                    report(index, Err(error));
                    continue;
                }
            };
            if reserved_at.elapsed() > WINDOW {
                queue.push_back(index);
                settled.push(reservation);
                are_all_written = false;
                continue;
            }
            let written = write(&reading.review, &host).await;
            are_all_written &= written.is_ok();
            if !matches!(written, Err(Failure::Unanswered(_))) {
                settled.push(reservation);
            }
            match written {
                Ok(()) => {
                    reading.review.note_written(&host);
                    report(index, Ok(Approval { host, is_new: true }));
                }
                // The next reading tells a double click from another machine that has taken the name.
                Err(Failure::Raced(_)) if may_retry[index] => {
                    may_retry[index] = false;
                    queue.push_back(index);
                }
                Err(Failure::Raced(error) | Failure::Final(error) | Failure::Unanswered(error)) => {
                    report(index, Err(error));
                }
            }
        }
        if are_all_written && options.mode == Mode::Add && !queue.is_empty() && reading.begun.elapsed() < REUSE {
            // The next reservation takes out those whose Hosts it sees.
            earlier = Some(reading);
        } else {
            assign::release(cluster, &settled).await;
        }
    }
    Ok(())
}

async fn write(review: &Review<'_>, host: &Record) -> Result<(), Failure> {
    let Ok(written) = tokio::time::timeout(WINDOW, review.write_host(host)).await else {
        let error = anyhow!("cannot write the Host: the API server did not answer within {} s", WINDOW.as_secs());
        return Err(Failure::Unanswered(error));
    };
    if let Err(error) = written {
        let failure = match &error {
            kube::Error::Api(status) if status.code == 409 => Failure::Raced,
            kube::Error::Api(status) if status.code < 500 => Failure::Final,
            _ => Failure::Unanswered,
        };
        return Err(failure(review.cluster.failed("write the Host")(error)));
    }
    let cleared = review.clear_way(host).await;
    cleared.with_context(|| format!("the Host {} is written ({})", host.name, host.summary())).map_err(Failure::Final)
}
