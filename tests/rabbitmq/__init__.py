"""What is particular to the RabbitMQ adapter."""
