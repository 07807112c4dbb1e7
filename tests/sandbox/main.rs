//! The static binary against a real API server and a real kernel, used as people use it.

#![allow(clippy::unwrap_used)]

mod around;
mod arrays;
mod commands;
mod endings;
mod harness;
mod kubelets;
mod manifests;
mod mpi;
mod restarts;
mod root;
mod sandbox;
mod scheduling;
mod settings;
mod sharing;
mod tasks;
mod trust;
mod vm;
