//! Prints the path of a protoc that cargo fetched.
//!
//! It must run before the workspace can be built. As a crate of its own it shares no dependency
//! with the workspace, so nothing is compiled twice.

fn main() -> Result<(), protoc_bin_vendored::Error> {
    println!("{}", protoc_bin_vendored::protoc_bin_path()?.display());
    Ok(())
}
