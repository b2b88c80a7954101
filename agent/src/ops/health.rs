//! Keeps an eye on the hardware.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_api::ops::health::Health;
use billet_sys::health as sensors;

use crate::model::channel::Output;
use crate::model::status;

const COMPONENT: &str = "hardware";
/// By then the drivers are there.
const FIRST: Duration = Duration::from_secs(15);
const INTERVAL: Duration = Duration::from_secs(60);
/// The wear of disks other than NVMe is read once in so many looks.
const DISK_TURNS: u32 = 10;

pub async fn run(health: &Output<Health>) -> Result<Infallible> {
    tokio::time::sleep(FIRST).await;
    let mut turns = (0..DISK_TURNS).cycle();
    loop {
        let old = (turns.next() != Some(0)).then(|| Health::clone(&health.get()));
        // A failing disk can take a minute to answer.
        let now = tokio::task::spawn_blocking(|| old.map_or_else(sensors::read, sensors::refresh)).await?;
        match now.faults().join("; ") {
            faults if faults.is_empty() => status::clear(COMPONENT),
            faults => status::problem(COMPONENT, faults),
        }
        health.set(now);
        tokio::time::sleep(INTERVAL).await;
    }
}
