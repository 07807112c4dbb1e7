//! The static binary against a real API server and a real kernel, used as people use it.

#![allow(clippy::unwrap_used)]

mod arrays;
mod commands;
mod endings;
mod harness;
mod kubelets;
mod manifests;
mod restarts;
mod root;
mod sandbox;
mod scheduling;
mod settings;
mod sharing;
mod trust;
mod vm;
