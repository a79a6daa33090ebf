//! Services under rucx.
