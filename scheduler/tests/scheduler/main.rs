//! The scheduler through its public calls: small cases, and seeded simulations with a checker.

#![allow(clippy::unwrap_used)]

mod backfill;

mod checker;
mod placement;
mod preemption;
mod priority;
mod reservations;
mod rig;
mod simulation;
mod traces;
