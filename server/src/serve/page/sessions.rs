//! Who is signed in. Sessions are in the memory of one replica.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use data_encoding::HEXLOWER;
use subtle::ConstantTimeEq;

use crate::Cluster;
use crate::key::random_seed;
use crate::rules::limits::Rate;

const LIFETIME: Duration = Duration::from_secs(3600);
const MAX_SESSIONS: usize = 128;

pub struct Session {
    pub id: String,
    /// Each form carries it.
    pub nonce: String,
    pub user: String,
    /// As that user.
    pub cluster: Cluster,
    /// How the last form went, to be shown once.
    pub outcome: RefCell<Option<Result<String, String>>>,
    begun: Instant,
}

pub struct Sessions {
    /// The oldest first.
    open: Vec<Rc<Session>>,
    /// Each try costs a request to the API server.
    pub tries: Rate,
}

fn is_equal(a: &str, b: &str) -> bool {
    a.as_bytes().ct_eq(b.as_bytes()).into()
}

impl Session {
    pub fn issued(&self, nonce: Option<&String>) -> bool {
        nonce.is_some_and(|nonce| is_equal(nonce, &self.nonce))
    }
}

impl Default for Sessions {
    fn default() -> Self {
        Self { open: Vec::new(), tries: Rate::new(Duration::from_millis(200), 20) }
    }
}

impl Sessions {
    /// Returns its id.
    pub fn begin(&mut self, user: String, cluster: Cluster) -> Result<String> {
        let (id, nonce) = (HEXLOWER.encode(&random_seed()?), HEXLOWER.encode(&random_seed()?));
        self.open.drain(..self.open.len().saturating_sub(MAX_SESSIONS - 1));
        self.open
            .push(Session { id: id.clone(), nonce, user, cluster, outcome: None.into(), begun: Instant::now() }.into());
        Ok(id)
    }

    pub fn find(&mut self, id: &str) -> Option<Rc<Session>> {
        self.open.retain(|session| session.begun.elapsed() < LIFETIME);
        self.open.iter().find(|session| is_equal(&session.id, id)).cloned()
    }

    pub fn end(&mut self, session: &Session) {
        self.open.retain(|other| other.id != session.id);
    }
}
