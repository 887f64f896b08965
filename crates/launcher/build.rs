//! Records where the backend's shared libraries are, so that `baton` needs no LD_LIBRARY_PATH.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    if let Ok(directory) = std::env::var("DEP_BATON_KERNELS_RPATH") {
        println!("cargo:rustc-link-arg=-Wl,-rpath,{directory}");
    }
}
