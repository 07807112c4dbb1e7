//! Torque's attributes, and the fields that stand for them.
