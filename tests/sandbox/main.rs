//! The static binary against a real API server and a real kernel, used as people use it.

#![allow(clippy::unwrap_used)]

mod accounting;
mod around;
mod arrays;
mod attributes;
mod browser;
mod clients;
mod commands;
mod control;
mod dashboard;
mod defaults;
mod doctor;
mod endings;
mod failover;
mod formats;
mod harness;
mod kubelets;
mod limits;
mod lost;
mod manifests;
mod metrics;
mod mpi;
mod policy;
mod qmgr;
mod release;
mod restarts;
mod root;
mod sandbox;
mod scheduling;
mod settings;
mod sharing;
mod shells;
mod signals;
mod stored;
mod submit_hosts;
mod tasks;
mod trust;
mod vm;
