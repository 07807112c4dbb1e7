//! Tests of qmgr.
