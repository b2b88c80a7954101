//! How a host is doing with a release on trial, at one moment.

use crate::probe::contact::NoContact;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Health {
    Well,
    /// Nothing is wrong, but it is too early to say that nothing will be.
    Settling(String),
    /// The host is in touch, and has been told that the control plane is down.
    Outage(String),
    /// There is no telling whether the host or the control plane is at fault.
    Silence(String),
    Ill(String),
}

impl From<NoContact> for Health {
    fn from(cause: NoContact) -> Self {
        match cause {
            NoContact::Outage => Self::Outage(cause.to_string()),
            NoContact::Silence(cause) => Self::Silence(cause),
            NoContact::Refused(_) => Self::Ill(cause.to_string()),
        }
    }
}
