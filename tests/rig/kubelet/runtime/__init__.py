"""What lies below a kubelet: the node's namespaces, its containers, and CDI."""
