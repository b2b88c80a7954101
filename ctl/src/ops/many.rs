//! Commands for all the hosts that a selector takes.

use anyhow::{Result, anyhow, bail, ensure};
use billet_server::client::review::selector::Selector;
use billet_server::client::review::{Entry, Review};
use billet_server::client::{Cluster, tickets};
use billet_server::now;
use clap::builder::NonEmptyStringValueParser;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};

use super::remote::{Known, Remote, Target, Way};
use crate::{ClusterArgs, DEADLINE, answered};

/// So many hosts are asked at once.
pub const WIDTH: usize = 64;

#[derive(clap::Args)]
pub struct Targets {
    /// Its name, or its fingerprint
    #[arg(value_name = "HOST", value_parser = NonEmptyStringValueParser::new(), required_unless_present_any = ["selector", "all"])]
    pub host: Option<String>,
    /// In place of HOST: the approved hosts that fit, such as `group=shops,release!=1.1.0`
    #[arg(short = 'l', long, value_name = "TERMS", conflicts_with = "rescue_key")]
    selector: Option<Selector>,
    /// In place of HOST: every approved host
    #[arg(long, conflicts_with_all = ["selector", "rescue_key"])]
    all: bool,
    #[command(flatten)]
    way: Way,
}

pub enum Choice {
    One(Target),
    Many(Many),
}

pub struct Many(Selector, Way);

pub async fn select(cluster: &Cluster, selector: &Selector) -> Result<Vec<Entry>> {
    let mut entries = Review::read(cluster).await?.with_configs().await?.entries();
    selector.check(&entries).map_err(|cause| anyhow!("--selector: {cause}"))?;
    entries.retain(|entry| selector.matches(entry, now()));
    Ok(entries)
}

impl Targets {
    pub fn are_many(&self) -> bool {
        self.all || self.selector.is_some()
    }

    pub fn choice(self) -> Result<Choice> {
        match (self.are_many(), self.host) {
            (false, Some(host)) => Ok(Choice::One(Target { host, way: self.way })),
            (true, None) => Ok(Choice::Many(Many(self.selector.unwrap_or_default(), self.way))),
            _ => bail!("give a host or a selector, not both"),
        }
    }
}

impl Many {
    pub fn with<T>(self, cluster: &ClusterArgs, work: impl AsyncFnOnce(Vec<Remote>) -> Result<T>) -> Result<T> {
        let Self(selector, way) = self;
        crate::runtime()?.block_on(async {
            let cluster = cluster.connect().await?;
            let read = async { tokio::try_join!(tickets::whoami(&cluster), select(&cluster, &selector)) };
            let (user, mut entries) = answered(DEADLINE, read).await?;
            entries.retain(|entry| entry.has_host && entry.record.is_some());
            ensure!(!entries.is_empty(), "no approved host fits; `billet host list` shows those that there are");
            let remote =
                |entry| Remote::one_of_many(Known { cluster: cluster.clone(), entry, user: user.clone() }, &way);
            work(entries.into_iter().map(remote).collect::<Result<_>>()?).await
        })
    }
}

/// Asks them side by side, with a bar on a terminal. The answers are in the order of the hosts.
pub async fn ask_each<T>(remotes: &[Remote], ask: impl AsyncFn(&Remote) -> T) -> Vec<T> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} hosts").expect("the template is valid");
    let (bar, ask) = (ProgressBar::new(remotes.len() as u64).with_style(style), &ask);
    let asked = stream::iter(remotes.iter().enumerate()).map(async |(place, remote)| (place, ask(remote).await));
    let mut answers: Vec<(usize, T)> = asked.buffer_unordered(WIDTH).inspect(|_| bar.inc(1)).collect().await;
    bar.finish_and_clear();
    answers.sort_by_key(|(place, _)| *place);
    answers.into_iter().map(|(_, answer)| answer).collect()
}
