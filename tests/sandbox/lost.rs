//! Tests of lost.
