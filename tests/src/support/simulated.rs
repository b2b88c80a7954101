//! A host without a VM. It speaks through the agent's own code, but can be made to ask for anything.

use anyhow::Result;
use billet_api::config::{Enrol, Source};
use billet_api::identity::HostKey;
use billet_api::message::{ConfigReport, Issued, Provision, Standing};
use billet_api::record::Record;
use billet_api::statement::{Facts, Statement};
use billet_qemu::wait_for;
use billet_wire::{Client, LinkError, Request};

use super::Site;

pub struct Simulated {
    key: HostKey,
    pub statement: Statement,
    pub enrol: Enrol,
}

impl Simulated {
    pub fn new(site: &Site, name: &str) -> Result<Self> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed)?;
        let key = HostKey::from_seed(&seed);
        let statement = Statement::sign(&key, &name.parse().map_err(anyhow::Error::msg)?, &Facts::default())?;
        Ok(Self { key, statement, enrol: Source::parse("site", site.config.as_bytes())?.config().enrol.clone() })
    }

    pub fn fingerprint(&self) -> String {
        self.statement.fingerprint.to_string()
    }

    fn talk<T>(&self, say: impl AsyncFnOnce(Client) -> Result<T, LinkError>) -> Result<T, LinkError> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        runtime.block_on(async {
            say(Client::connect(&self.enrol.servers[0], self.key.signing(), &self.enrol.server_keys).await?).await
        })
    }

    pub fn announce(&self) -> Result<Standing, LinkError> {
        self.talk(async |mut client| Ok(client.announce(&self.statement).await?.standing))
    }

    pub fn ask(&self, request: &Request) -> Result<Issued, LinkError> {
        self.talk(async |mut client| client.certificate(&request.message).await)
    }

    pub fn provision(&self) -> Result<Provision, LinkError> {
        self.talk(async |mut client| client.config(&ConfigReport::default()).await)
    }

    /// Waits until the server's answer is the expected one. It learns of changes through a watch.
    pub fn until(&self, expected: fn(&Standing) -> bool) -> Result<Standing> {
        wait_for("the server to change its answer", 60, || Ok(self.announce().ok().filter(expected)))
    }

    /// Has the host approved from its file, and waits until the server knows.
    pub fn approve(&self, site: &Site) -> Result<()> {
        let file = site.lab.write("simulated.yaml", Record::from(self.statement.clone()).to_yaml())?;
        site.billet(&["host", "approve", &file, "--fingerprint", &self.fingerprint()])?;
        self.until(|standing| matches!(standing, Standing::Approved { .. })).map(drop)
    }

    /// Checks that a request is refused for this cause.
    #[track_caller]
    pub fn refused(&self, request: &Request, cause: &str) {
        match self.ask(request) {
            Err(LinkError::Refused { cause: given, .. }) => assert!(given.contains(cause), "{given:?} lacks {cause:?}"),
            Err(error) => panic!("no answer instead of {cause:?}: {error}"),
            Ok(_) => panic!("a certificate was issued instead of {cause:?}"),
        }
    }
}
