//! What an operator sees of a host and can have it do: commands, the diagnosis, the screen, metrics, logs and Events.

mod capture;
pub mod commands;
pub mod dashboard;
pub mod doctor;
pub mod events;
pub mod health;
mod logs;
pub mod metrics;
pub mod overview;
pub mod power;
mod probes;
pub mod shipping;
