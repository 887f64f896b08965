//! With the feature `libtorch`, compiles the bindings that tch lacks.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    #[cfg(feature = "libtorch")]
    compile_libtorch_bindings();
}

#[cfg(feature = "libtorch")]
fn compile_libtorch_bindings() {
    use std::path::PathBuf;

    const SOURCE: &str = "src/libtorch/bindings/bindings.cpp";
    let read_path_variable = |variable: &str| {
        println!("cargo:rerun-if-env-changed={variable}");
        std::env::var_os(variable).map(PathBuf::from)
    };
    let root = read_path_variable("LIBTORCH")
        .expect("LIBTORCH is not set: run scripts/setup-libtorch first");
    let libraries = root.join("lib");
    let mut build = cc::Build::new();
    build
        .cpp(true)
        .std("c++17")
        .opt_level(1)
        .warnings(false)
        .include(root.join("include"))
        .file(SOURCE);
    let has_cuda = libraries.join("libtorch_cuda.so").exists();
    if has_cuda {
        let headers = read_path_variable("BATON_CUDA_INCLUDE")
            .expect("BATON_CUDA_INCLUDE is not set: run scripts/setup-libtorch first");
        build.define("WITH_CUDA", None);
        build.includes(std::env::split_paths(&headers));
    }
    build.compile("baton_bindings");
    println!("cargo:rerun-if-changed={SOURCE}");
    for library in ["torch_cpu", "c10"]
        .into_iter()
        .chain(["torch_cuda", "c10_cuda"].into_iter().filter(|_| has_cuda))
    {
        println!("cargo:rustc-link-lib={library}");
    }
    // For this crate's tests. A program's own build script gets the directory as
    // DEP_BATON_KERNELS_RPATH.
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", libraries.display());
    println!("cargo:rpath={}", libraries.display());
}
